"""The shared words: jobs, facts, records, commands and the back-end protocol."""
