//go:build !linux

package socket

import (
	"errors"
	"net"

	"github.com/batchfit/batchfit/internal/buffer"
)

// raw exists only on Linux.
type raw struct{}

func newRaw(net.Conn) *raw { return nil }

func sendState(net.Conn) (acked uint64, unsent uint32) { return 0, 0 }

func (*raw) fill(int) (*buffer.Buffer, error) { return nil, errors.ErrUnsupported }
func (*raw) read([]byte) (int, error)         { return 0, errors.ErrUnsupported }
func (*raw) write([][]byte) error             { return errors.ErrUnsupported }
