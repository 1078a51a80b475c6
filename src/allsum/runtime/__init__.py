"""Running plans: joining a job, connecting its ranks, and the `Communicator`."""
