"""What any program can be asked: its plate over the rows, held-out scores and replicates."""
