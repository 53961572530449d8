"""Each family has a folder, and `common` has what several of them share. `hydit.catalog` lists them."""
