"""What a set of rows amounts to, with no prior and no names."""
