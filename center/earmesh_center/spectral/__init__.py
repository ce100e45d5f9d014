"""Many talkers from few microphones: the spatio-spectral model of Asaei et al. (2014)."""
