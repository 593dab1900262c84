"""The side-by-side benchmark of steadylm and other servers."""
