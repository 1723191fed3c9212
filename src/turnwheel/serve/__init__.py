"""Front ends for other programs: HTTP, A2A and editors. Each only translates to the session API."""
