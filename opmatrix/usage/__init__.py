"""What programs call: the tracer, its database, rankings and selective-build lists."""
