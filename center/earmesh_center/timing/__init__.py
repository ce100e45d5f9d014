"""The timing model: any signal, located from the arrival times that the sketch keeps."""
