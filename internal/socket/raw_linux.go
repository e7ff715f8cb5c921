package socket

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/batchfit/batchfit/internal/buffer"
)

// maxVectors is the most slices that one call may write (IOV_MAX).
const maxVectors = 1024

// raw makes its system calls without telling the scheduler. They cannot block, and telling it wakes the runtime's
// monitor thread each time that an idle process gets a request, which costs more than the request does.
//
// Recvfrom, sendto and sendmsg skip the file layer that read and writev pass through.
// The arguments and results of a call are fields, and the callbacks are made once, so that nothing is allocated.
type raw struct {
	conn                       syscall.RawConn
	tryFill, tryRead, tryWrite func(fd uintptr) (done bool)

	size    int
	filled  *buffer.Buffer
	into    []byte
	got     int
	readErr error

	vectors  []unix.Iovec
	unsent   []unix.Iovec
	writeErr error
}

func newRaw(conn net.Conn) *raw {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	rawConn, err := tcp.SyscallConn()
	if err != nil {
		return nil
	}
	r := &raw{conn: rawConn}
	r.tryFill, r.tryRead, r.tryWrite = r.fillOnce, r.readOnce, r.writeOnce
	return r
}

func (r *raw) fill(size int) (*buffer.Buffer, error) {
	r.size = size
	err := r.conn.Read(r.tryFill)
	filled := r.filled
	if r.filled, r.into = nil, nil; err == nil {
		err = r.readErr
	}
	return filled, err
}

func (r *raw) fillOnce(fd uintptr) (done bool) {
	b := buffer.ReadAhead(r.size, waitingBytes)
	r.into = b.B[:min(r.size, cap(b.B))]
	if done = r.readOnce(fd); done && r.readErr == nil {
		b.B, r.filled = b.B[:r.got], b
	} else {
		r.into = nil
		b.Release()
	}
	return done
}

func (r *raw) read(p []byte) (int, error) {
	r.into = p
	err := r.conn.Read(r.tryRead)
	if r.into = nil; err != nil {
		return 0, err
	}
	return r.got, r.readErr
}

func (r *raw) readOnce(fd uintptr) (done bool) {
	for {
		n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&r.into[0])), uintptr(len(r.into)), 0, 0, 0)
		switch r.got, r.readErr = 0, nil; {
		case errno == syscall.EINTR:
			continue
		case errno == syscall.EAGAIN:
			return false
		case errno != 0:
			r.readErr = os.NewSyscallError("read", errno)
		case n == 0:
			r.readErr = io.EOF
		default:
			r.got = int(n)
		}
		return true
	}
}

func (r *raw) write(slices [][]byte) error {
	r.vectors = r.vectors[:0]
	for _, slice := range slices {
		if len(slice) > 0 {
			vector := unix.Iovec{Base: &slice[0]}
			vector.SetLen(len(slice))
			r.vectors = append(r.vectors, vector)
		}
	}
	r.unsent, r.writeErr = r.vectors, nil
	err := r.conn.Write(r.tryWrite)
	if clear(r.vectors); err != nil {
		return err
	}
	return r.writeErr
}

func (r *raw) writeOnce(fd uintptr) (done bool) {
	for len(r.unsent) > 0 {
		switch n, errno := send(fd, r.unsent); errno {
		case 0:
			r.sent(int(n))
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			r.writeErr = os.NewSyscallError("write", errno)
			return true
		}
	}
	return true
}

// send uses sendto for a single slice, which spares the kernel copying and checking a message header.
func send(fd uintptr, vectors []unix.Iovec) (n uintptr, errno syscall.Errno) {
	if len(vectors) == 1 {
		n, _, errno = syscall.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(vectors[0].Base)), uintptr(vectors[0].Len), unix.MSG_NOSIGNAL, 0, 0)
		return n, errno
	}
	message := unix.Msghdr{Iov: &vectors[0]}
	message.SetIovlen(min(len(vectors), maxVectors))
	n, _, errno = syscall.RawSyscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	return n, errno
}

func (r *raw) sent(n int) {
	for n > 0 {
		first := &r.unsent[0]
		length := int(first.Len)
		if n < length {
			first.Base = &unsafe.Slice(first.Base, length)[n]
			first.SetLen(length - n)
			return
		}
		r.unsent, n = r.unsent[1:], n-length
	}
}

// sendState returns how many bytes the peer's TCP has acknowledged and how many wait to be sent to it, or zeros.
func sendState(conn net.Conn) (acked uint64, unsent uint32) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		if rawConn, err := tcp.SyscallConn(); err == nil {
			_ = rawConn.Control(func(fd uintptr) {
				if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
					acked, unsent = info.Bytes_acked, info.Notsent_bytes
				}
			})
		}
	}
	return acked, unsent
}
