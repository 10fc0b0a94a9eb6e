"""What a run saves, the file format and the folder. Nothing here is public."""
