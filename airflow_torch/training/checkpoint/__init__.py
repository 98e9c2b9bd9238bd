"""Checkpoints: what goes into one, when it is saved, and how it is stored.

train_state       the user's objects as one state, and back
schedule          when a `Run` saves, and the resume that it begins with
manager           saves in the background
store             listing, receipts, checksums, recovery and pruning, for both of the layouts:
run_store           a `Run`'s, with a receipt for each rank. It chooses the format of the files,
format_v1             of which this is the only one so far
framework_store     Lightning's and the Trainer's, with one receipt for the framework's own files
"""
