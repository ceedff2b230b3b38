"""Tables, summaries and snippets for other tools."""
