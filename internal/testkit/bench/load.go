package main

import (
	"crypto/tls"
	"math"
	"net"
	"slices"
	"time"
)

// result is one round. Times are in microseconds.
type result struct {
	cpu, ratio, rate, megabytes, median, p99 float64
}

func (p *path) dial(bufferBytes int) (peer, error) {
	conn, err := net.Dial("tcp", p.address)
	if err != nil {
		return peer{}, err
	}
	if p.tls != nil {
		secure := tls.Client(conn, p.tls)
		conn, err = secure, secure.Handshake()
	}
	return newPeer(conn, bufferBytes), err
}

// receive reads a response to one of the producer's requests, and fails if a partition did.
func (p *producer) receive(c peer) (length int, err error) {
	most := 4
	if p.produces() {
		most = math.MaxInt
	}
	length, frame, err := c.next(most)
	if err == nil && p.produces() {
		err = produceError(frame)
	}
	if err == nil {
		_, err = c.in.Discard(length)
	}
	return length, err
}

func (p *producer) roundTrip(c peer) error {
	if _, err := c.Write(p.next(time.Now())); err != nil {
		return err
	}
	_, err := p.receive(c)
	return err
}

// replay sends the producer's requests round and round on one connection, each in a write of its own as clients do, and
// at least once.
func replay(p *path, from *producer, inFlight int, duration time.Duration) (result, error) {
	c, err := p.dial(largeBuffer)
	if err != nil {
		return result{}, err
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(duration + time.Minute))

	var sentAt []time.Time
	var trips []float64
	bytes, cpuBefore, start := 0, p.cpu(), time.Now()
	for now := start; ; now = time.Now() {
		if sending := now.Sub(start) < duration || len(sentAt) < len(from.requests); sending && len(sentAt)-len(trips) < inFlight {
			frame := from.next(now)
			sentAt, bytes = append(sentAt, now), bytes+len(frame)
			_, err = c.Write(frame)
		} else if len(trips) < len(sentAt) {
			var length int
			length, err = from.receive(c)
			trips, bytes = append(trips, float64(time.Since(sentAt[len(trips)]))/1e3), bytes+length
		} else {
			break
		}
		if err != nil {
			return result{}, err
		}
	}
	seconds, n := time.Since(start).Seconds(), len(trips)
	cpu := float64(p.cpu()-cpuBefore) / 1e3 / float64(n)
	slices.Sort(trips)
	return result{cpu: cpu, rate: float64(n) / seconds, megabytes: float64(bytes) / 1e6 / seconds, median: trips[n/2], p99: trips[n*99/100]}, nil
}
