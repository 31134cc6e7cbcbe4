"""Who is in the job, and the messages that say so."""
