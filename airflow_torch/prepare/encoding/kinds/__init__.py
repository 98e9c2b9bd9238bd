"""One module for each kind of feature: its options, how it is fitted, its stored form and its encoding.

To add a kind, such as `Audio`, write its arguments as a dataclass in `airflow_torch/features.py`, list that
in `__all__` there, and define `FittedAudio` in `audio.py` here. `categorical.py` is a short one to follow.

Users pickle these objects with their models, so a class that moves must still be found where it was.
"""
