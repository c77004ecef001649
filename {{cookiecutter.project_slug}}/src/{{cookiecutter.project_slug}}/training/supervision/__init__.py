"""What happens between steps: logging, saving and stopping."""
