"""The benchmark runner. It lives here so that its peers can run with no device registered."""
