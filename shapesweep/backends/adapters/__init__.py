"""One module per backend. Each imports its compiler, so only workers import these."""
