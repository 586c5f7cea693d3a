"""Where groups wait between collector and learner: in memory, in a file or in SQL."""
