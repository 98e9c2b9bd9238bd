"""The ways in which ranks keep their copies of a model in step."""
