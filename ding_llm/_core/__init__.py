"""What every package needs: the log, plug-ins, secrets, text files and other processes."""
