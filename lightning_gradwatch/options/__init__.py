"""The options: how each is declared, where its value comes from, and how those of several callbacks combine."""
