"""`fuse`: traces a function, finds its norms, grows a region round each, cuts it, and binds it as one primitive."""
