"""Reading the files that people save: tables, JSON, spreadsheets, Parquet and tar shards."""
