package main

import (
	"bufio"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"time"
)

// result is one round. Times are in microseconds.
type result struct {
	cpu, ratio, rate, megabytes, median, p99 float64
}

// peer reads frames and throws them away.
type peer struct {
	net.Conn
	in *bufio.Reader
}

func newPeer(conn net.Conn) peer { return peer{conn, bufio.NewReaderSize(conn, 256<<10)} }

func dial(address string) (peer, error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return peer{}, err
	}
	return peer{conn, bufio.NewReaderSize(conn, 512)}, nil
}

// next returns the next frame's length and its first bytes, without consuming it.
func (p peer) next(most int) (length int, head []byte, err error) {
	if head, err = p.in.Peek(4); err != nil {
		return 0, nil, err
	}
	length = 4 + int(binary.BigEndian.Uint32(head))
	head, err = p.in.Peek(min(length, most))
	return length, head, err
}

// skipResponse reads a response. The sink's only short ones are to Produce, and must be successes.
func (p peer) skipResponse() (length int, err error) {
	length, head, err := p.next(256)
	if err == nil && length == len(head) && !succeeded(head) {
		return 0, errors.New("a Produce request failed")
	}
	if err == nil {
		_, err = p.in.Discard(length)
	}
	return length, err
}

func (p peer) roundTrip(frame []byte) error {
	if _, err := p.Write(frame); err != nil {
		return err
	}
	_, err := p.skipResponse()
	return err
}

// replay sends the frames round and round on one connection, each in a write of its own as clients do, and at
// least once.
func replay(p *path, frames [][]byte, inFlight int, duration time.Duration) (result, error) {
	c, err := dial(p.address)
	if err != nil {
		return result{}, err
	}
	defer c.Close()
	c = newPeer(c.Conn)
	_ = c.SetDeadline(time.Now().Add(duration + time.Minute))

	var sentAt []time.Time
	var trips []float64
	bytes, cpuBefore, start := 0, p.cpu(), time.Now()
	for now := start; ; now = time.Now() {
		if sending := now.Sub(start) < duration || len(sentAt) < len(frames); sending && len(sentAt)-len(trips) < inFlight {
			frame := frames[len(sentAt)%len(frames)]
			sentAt, bytes = append(sentAt, now), bytes+len(frame)
			_, err = c.Write(frame)
		} else if len(trips) < len(sentAt) {
			var length int
			length, err = c.skipResponse()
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
