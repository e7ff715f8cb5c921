package observe

// AloneSizes are the most that a record of a batch takes as a batch by itself. One that could not be measured is 0.
type AloneSizes struct {
	// Counted is as the broker counts it. Sent and Gzipped are on a topic that keeps the producer's codec.
	Counted, Sent, Gzipped int
	// AllUnfit sums Counted over the records that are over the limit.
	AllUnfit int
}

// Max returns the larger of each size.
func (a AloneSizes) Max(b AloneSizes) AloneSizes {
	return AloneSizes{max(a.Counted, b.Counted), max(a.Sent, b.Sent), max(a.Gzipped, b.Gzipped), max(a.AllUnfit, b.AllUnfit)}
}
