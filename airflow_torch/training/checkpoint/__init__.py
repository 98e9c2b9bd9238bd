"""Checkpoints: what goes into one, when it is saved, and how it is stored.

train_state       the user's objects as one state, and back
schedule          when a `Run` saves, and the resume that it begins with
manager           saves in the background
references        a state as a skeleton of plain values, and the tensors that it refers to
staging           shares the tensors out among the ranks, and copies this rank's to the host
shards            makes the tensors that a checkpoint is read into, sharded as the script's are now
chunks            fills them from stored chunks, however those were cut
fetching          verified local copies of files, each fetched once for a node
safe_load         reads a skeleton without running code from it
store             listing, receipts, recovery and pruning, for both of the layouts:
run_store           a `Run`'s, with a receipt for each rank. Its files are in
format_v2             the format that is written,
format_v1             or in the one before, which is only read
framework_store     Lightning's and the Trainer's, with one receipt for the framework's own files
"""
