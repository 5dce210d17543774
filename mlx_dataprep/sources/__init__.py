"""Files and Hub datasets, read as located raw rows."""
