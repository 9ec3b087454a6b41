"""What each release offered and stored, in a folder named after it, and the tests that it all still works."""
