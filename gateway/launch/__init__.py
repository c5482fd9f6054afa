"""The processes of `forebay serve`."""
