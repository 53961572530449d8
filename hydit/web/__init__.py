"""The Gradio page, a client of the server's queue."""
