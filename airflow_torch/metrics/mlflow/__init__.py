"""Copies a training's history from the workspace to MLflow. It runs in the task or its trigger."""
