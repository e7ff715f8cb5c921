// Package footprint holds the formula that bounds the proxy's resident memory, and fits the settings to a container.
package footprint

import (
	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/protocol"
)

const kiB, miB = 1 << 10, 1 << 20

// The parts that no setting changes.
const (
	// Program is the pages of the binary, which Go's memory limit does not count.
	Program = 37 * miB
	// Journal is what the journal keeps in memory.
	Journal = 16 * miB
	// Admin is the metrics, and the admin server with its responses.
	Admin = 12 * miB
	// CodecState is the most that one compressor takes.
	CodecState = 7 * miB

	// Store is the buffers of the offload store, beside the values.
	Store = 32 * miB

	openStub       = 16 * miB
	leastResponses = 1 * miB
	fixed          = Program + Journal + Admin + CodecState + protocol.SpareBytes + leastResponses + buffer.MaxReadAhead + buffer.MaxExcess
)

const (
	// perConnection is its goroutines, sockets and allowances. TLS adds perTLS for each side that has it.
	perConnection, perTLS = 80 * kiB, 64 * kiB
	// perOffloading is what offload remembers of a connection's topics and partitions.
	perOffloading = 48 * kiB
	perProducer   = 1 * kiB
	// Admin covers freeLabels of --max-labels. Each further one is a topic's series, scraped.
	freeLabels, perLabel = 500, 24 * kiB
)

// Frames returns the size of the pool for requests. The pools leave 3/16 of --memory for Go's garbage.
func Frames(c *config.Config) int { return int(c.Memory)/2 - Fetched(c) }

// Fetched returns the size of the pool for consumers' responses. Without offload they pass as they arrive.
func Fetched(c *config.Config) int {
	if !c.Offloads() {
		return 0
	}
	return int(c.Memory) / 4
}

// LargestFetched returns the longest response that a consumer can get while offload is on. A first batch comes whole, whatever
// max_bytes is.
func LargestFetched(c *config.Config) int { return max(Fetched(c), int(c.MaxClientRequest), 2*miB) }

// Working returns the size of the pool in which batches are opened and pieces made.
func Working(c *config.Config) int { return int(c.Memory) / 4 }

// Responses returns the size of the pool for responses that are held whole.
func Responses(c *config.Config) int { return max(int(c.Memory)/16, leastResponses) }

// Statistics returns the memory for what is known of topics and clients, and for making a report of it.
func Statistics(c *config.Config) int {
	return (min(max(int(c.Memory), 96*miB), 512*miB) - 80*miB) * 5 / 16
}

// Decoded returns the most that the topics and partitions of one Produce request may take once decoded.
func Decoded(c *config.Config) int { return max(int(c.MaxClientRequest)/2, 4*miB) }

// OpenBatches returns the working memory from which a connection opens no further batch.
func OpenBatches(maxDecompressed int) int { return maxDecompressed / 8 }

// KeptBuffers returns what large buffers may take before idle ones are dropped. It is the part of the working memory's
// overdraft that no index of records can fill, so it adds nothing to the Bound.
func KeptBuffers(c *config.Config) int {
	return int(c.MaxDecompressed)/2 + OpenBatches(int(c.MaxDecompressed))
}

// Bound returns the most resident memory that the proxy takes with these settings, for any traffic, provided that Go's
// memory limit is at most GoLimit.
func Bound(c *config.Config) int {
	const lengthPrefix = 4
	request, decompressed := buffer.Capacity(int(c.MaxClientRequest)+lengthPrefix), buffer.Capacity(int(c.MaxDecompressed))

	// One request at a time may overdraw the frames, and one connection the working memory.
	overdrafts := Decoded(c) + decompressed*3/2 + OpenBatches(decompressed)
	if frames := Frames(c); request > frames-frames/4 {
		overdrafts += request
	}
	if c.Bridge { // the converted batches, and a new frame that also has those which were rejected
		overdrafts += 3 * request
	}
	connection := perConnection
	if c.Offloads() { // one response at a time may overdraw its pool, with its records and while a stub is opened
		overdrafts += buffer.Capacity(LargestFetched(c)) + max(buffer.Capacity(c.LargestOffloaded()), Fetched(c)) + openStub + Store
		connection += perOffloading
	}
	if c.TLSCert != "" {
		connection += perTLS
	}
	if c.UsesBrokerTLS() {
		connection += perTLS
	}
	return fixed + int(c.Memory) + Statistics(c) + overdrafts + c.MaxConnections*connection + c.MaxProducers*perProducer + max(c.MaxLabels-freeLabels, 0)*perLabel
}

// GoLimit returns the memory limit for Go's collector that keeps garbage within a bound. That limit is soft, so it
// leaves a sixteenth for what is allocated during a collection.
func GoLimit(bound int) int { return bound - Program - bound/16 }
