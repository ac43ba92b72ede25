"""Reading users' tables, from files or frames. `table.read_table` is the way in."""
