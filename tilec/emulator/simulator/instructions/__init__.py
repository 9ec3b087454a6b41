"""What each op does. Every file has a table, `RULES`, from op names to the functions that emit their steps."""
