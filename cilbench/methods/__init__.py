"""The built-in methods and their registry. Importing this package imports no method."""
