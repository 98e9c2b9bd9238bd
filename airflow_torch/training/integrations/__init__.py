"""What the callbacks for Lightning and the Hugging Face Trainer are made of."""
