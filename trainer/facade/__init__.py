"""All that code written for Lightning sees of a Trainer."""
