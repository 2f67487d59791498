"""The ring against other transports, and against stock as batches and workers grow."""
