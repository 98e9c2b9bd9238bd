"""The task's side of a training: builds the job, starts it, and follows it to its result."""
