"""Reports as text, Markdown and JUnit. Whatever came from an image or a log stays text in each."""
