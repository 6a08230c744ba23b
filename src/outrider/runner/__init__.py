"""The loop that journals each event and carries out each command."""
