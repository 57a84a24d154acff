"""Workers, endpoints and what runs once per connection."""
