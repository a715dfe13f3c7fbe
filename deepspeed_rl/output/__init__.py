"""What a run leaves behind: its folder, checkpoints, report and warnings. Only the first rank writes."""
