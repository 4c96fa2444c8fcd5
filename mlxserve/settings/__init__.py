"""Every setting: its declaration, where its value comes from, and the file's writer."""
