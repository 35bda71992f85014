"""`make bench`. Each module here with a `measure(lab)` adds rows to the table."""
