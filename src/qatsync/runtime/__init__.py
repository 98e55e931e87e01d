"""What runs during a prepared model's forward, and the state that it uses."""
