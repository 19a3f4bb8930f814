"""The only code that calls the kernel."""
