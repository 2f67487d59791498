"""What all of a job's processes read from one piece of memory."""
