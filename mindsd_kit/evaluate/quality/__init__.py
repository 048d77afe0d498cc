"""`mindsd bench --quality`: what each method loses, for the arithmetic and the time that it spends."""
