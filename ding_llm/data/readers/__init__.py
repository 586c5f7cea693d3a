"""The rows of a dataset, from files, folders, the Hub and databases."""
