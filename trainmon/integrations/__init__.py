"""This package holds callbacks for trainers. Each imports its trainer, so `import trainmon` loads none of them."""
