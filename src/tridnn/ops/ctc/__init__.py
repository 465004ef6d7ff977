"""The connectionist temporal classification (CTC) loss."""
