"""The one place that knows every session, and decides which job runs where and when."""
